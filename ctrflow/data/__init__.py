"""Reading, checking and splitting raw rows. Private."""
