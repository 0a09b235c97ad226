"""Invented short questions, sorted by the kind of answer that they want. Every class asks about the same subjects."""

import random

SUBJECTS = """
    telescope bicycle volcano opera railway penicillin chess lighthouse submarine violin glacier parliament pyramid
    telephone marathon cathedral vaccine satellite novel airport revolution bridge comet museum desert orchestra
    computer empire festival canal newspaper university tunnel cartoon stadium treaty camera dinosaur castle robot
    election earthquake ballet currency helicopter library hurricane statue rocket circus dictionary harbour piano
    """
KINDS = "first oldest largest famous modern ancient national longest original smallest royal last"
FORMS = {
    "person": (
        *("Who invented {}", "Who was the owner of {}", "Who wrote about {}", "Who is known for {}", "Whose was {}"),
        *("What president opened {}", "Which actor played in {}", "What company made {}", "Name the man behind {}"),
    ),
    "place": (
        *("Where is {}", "Where did {} come from", "Where can I find {}", "Where was {} built", "What river is by {}"),
        *("What country has {}", "In which city is {}", "What state is home to {}", "Which island had {}"),
    ),
    "number": (
        *("How many people saw {}", "How many parts has {}", "How much did {} cost", "When was {} made"),
        *("How long is {}", "What year did {} appear", "How old is {}", "When did {} end", "What is the size of {}"),
    ),
    "description": (
        *("What is {}", "Why is {} important", "How does {} work", "How do you use {}", "What caused {}"),
        *("Why did {} fail", "What is the history of {}", "What does {} mean", "How was {} made"),
    ),
    "thing": (
        *("What color is {}", "What animal lives near {}", "Which film shows {}", "What is {} made of"),
        *("What food was served at {}", "Name a song about {}", "What game is like {}", "What is {} called"),
    ),
}


def questions(count, seed=0):
    """So many distinct questions, and their labels."""
    every = [
        (form.format(f"the {kind} {subject}") + "?", label)
        for label, forms in FORMS.items()
        for form in forms
        for kind in KINDS.split()
        for subject in SUBJECTS.split()
    ]
    texts, labels = zip(*random.Random(seed).sample(every, count), strict=True)
    return list(texts), list(labels)
