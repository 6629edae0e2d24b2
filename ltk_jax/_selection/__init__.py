"""Who is held out, the held-out values, and what follows from them: alpha and uncertainty."""
