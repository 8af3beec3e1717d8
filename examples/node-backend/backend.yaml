name: parrot
description: repeats the lines of a .parrot file
command: [node, ./server.js]
suffixes: [.parrot]
options:
  delay_ms: integer
