"""One file for each kind of op. It ends with the functions that bind its kernels."""
