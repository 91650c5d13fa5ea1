//! What the operating system offers: limits, topology, files and memory.
