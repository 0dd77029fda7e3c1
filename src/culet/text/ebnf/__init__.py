"""From EBNF as llama.cpp writes it to llguidance's Lark.

llguidance's own converter garbles Unicode escapes and some names, and its time grows with the square of the rules.
"""
