"""What tests/e2e/test_manual.py needs to read the manual and to follow it."""
