names:
- bolt
- nut
- washer
val: images/val
