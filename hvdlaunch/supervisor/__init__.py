"""Run a plan: connections, attempts, the rendezvous store, diagnosis and the run directory."""
