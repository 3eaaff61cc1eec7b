"""What runs in the job's own interpreter. It imports nothing but Ray, the psutil in Ray, and the standard library."""
