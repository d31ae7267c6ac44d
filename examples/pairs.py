"""Questions and their answers, for the embedding examples."""

# Replace these with your own pairs. The other answers in a batch are the negatives.
PAIRS = [
    ("How do I reset my password?", "Use the link on the sign-in page."),
    ("Where is my order?", "The tracking number is in your confirmation mail."),
    ("Can I pay later?", "Invoices are due after thirty days."),
    ("It arrived broken.", "Send a photo and we will replace it."),
    ("Do you ship abroad?", "We deliver to most of Europe."),
    ("I want to stop my plan.", "Subscriptions end from the account page."),
    ("Is there a student price?", "Show a campus card for a fifth off."),
    ("When are you open?", "Weekdays from nine to five."),
]
