//! The cluster's messages and its gRPC and QUIC transports.
