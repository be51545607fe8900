//! Outcomes beside the effects that a backend counted, behind real proxies and libraries.
