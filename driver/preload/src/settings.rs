//! What `bareverbs run` asks for through the environment.
