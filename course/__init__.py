"""A course in which a learner writes parts of the real engine. `README.md` is its first page.

    exercises.py    which functions each exercise leaves blank
    start.py        makes a learner's copy, with the help of `source.py`
    check.py        hands exercises to a second process, `grading.py`, and collects its verdicts
    graft.py        puts the learner's functions into our engine, in that process's memory
    compare.py      plays a history on both engines, finds the first difference, and shrinks it
    supervision.py  limits the learner's time, and lets their prints and breakpoints work
    history.py      what a grader is made of: cases, actions and facts
    graders/        each exercise's histories, and what to observe in them
    real_model.py   the last exercise's run, whose formula is in `prediction.py`

The solutions are the engine's own source. nanoserve never imports this package.
"""
