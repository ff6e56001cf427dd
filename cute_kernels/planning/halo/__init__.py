"""Planning for the halo route: which layers it takes, its kernels, their cost and their launches."""
