"""The code behind adq.py.

request.py settles what is wanted, recipe.py turns that into a value for each setting, transaction.py
brings the machine to those values or back, and check.py compares. All of them reach the machine through
system.py.
"""
