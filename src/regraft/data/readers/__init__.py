"""Files and data sets as blocks of rows that can be read in any order, each without the rest."""
