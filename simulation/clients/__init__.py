"""The users of the application. They are outside its processes, so no fault strikes them."""
