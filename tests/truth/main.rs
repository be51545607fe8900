//! Outcomes beside the effects that a backend counted, behind real proxies and libraries.

mod backend;
mod callers;
mod effects;
mod grpcio;
mod layers;
mod manual;
mod proxies;
mod queues;
mod shutdowns;
