//! Matches by `sniRegex` and `client`, and rules that refuse.
