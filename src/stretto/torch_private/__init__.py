"""Every private name of torch that Stretto uses. Each has a test that fails when torch changes it."""
