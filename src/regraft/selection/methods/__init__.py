"""The functions that fill damage tables. Each is named by a record in `config.METHODS`, and has the form

    def fill(context: SearchContext, problem: SearchProblem) -> list[DamageTable]

It returns one table, or several estimates with the most trusted first. Under an open goal the budget is a first guess,
and the first table serves every later trial. A stopped search calls the function again, so it keeps whatever is costly
in the journal, through `context.scores` or `context.each`.
"""
