"""The published methods. They are leaves: nothing else in `common` imports them."""
