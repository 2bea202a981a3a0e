//! An ingress with `forward`: plain TCP.
