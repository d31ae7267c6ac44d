"""What a report holds, how it is stored and shown, and the advice that follows from it. None of this needs torch."""
