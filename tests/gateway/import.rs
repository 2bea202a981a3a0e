//! `snigate import`

mod differential;
