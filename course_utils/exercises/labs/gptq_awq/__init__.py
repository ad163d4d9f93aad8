"""The network of lab F."""
