"""What the tests share. Nothing in here is a test."""
