"""One file for each public function. Each reads from top to bottom: open, plan, run, summarize."""
