//! A HostMap: one line for a name.
