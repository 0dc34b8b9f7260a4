"""The CPU back end. Each kernel file ends with the functions that bind its kernels to ops."""
