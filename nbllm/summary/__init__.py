"""What a job tells its user: results, the verdict and reports."""
