"""The prompt side: offers at the desk, and each rank's readers and staging leases."""
