//! The terms on which a worker and a connection share the worker's time.

/// Why a connection is being run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The connection is new, or one of its sockets is ready. It does only what is quick.
    Event,
    /// The connection had yielded, and its turn has come. Only now does a bulk flow move.
    Turn,
    Deadline,
}

/// What a connection that goes on needs next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// There is nothing to do until a socket is ready or the deadline comes.
    Wait,
    /// There is more to do now, after its neighbours have had a turn.
    Yield,
}
