"""What lasts of a thread: the stored entries, and one holder's access to them."""
