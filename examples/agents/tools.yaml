tools:
  - function: lockers.py:look_up
    name: locker_code
    description: Get the four-digit code that opens a locker.
