"""The search: which units (layers or KV heads) get which mixers.

    offers.py    the mixers that suit the goal's target
    menu.py      the units, and the options of each
    problem.py   the goal, as a price for each option and a budget
    methods/     fill a table with the damage that each option does in each unit
    solver.py    the least damaging layout within the budget
    trials.py    closes in on the budget, if the goal states only a quality
    search.py    measures the best layouts on held-out text, and chooses one

For the user's own tasks, task_parts.py divides the questions, own_tasks.py asks them, and keeping.py judges a trial by
the estimate in losses.py.
context.py makes and scores the hybrid of any layout, and saved.py checks what it keeps in the journal.
A new method is a function in methods/ and a record in `config.METHODS`.
"""
