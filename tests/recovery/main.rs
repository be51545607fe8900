//! Stores and servers through freezes, failovers and overload.
