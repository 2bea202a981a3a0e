# The variables by which a process hands over to the next one on SIGUSR2.
sockets: SNIGATE_UPGRADE_SOCKETS
ready: SNIGATE_UPGRADE_READY
files: SNIGATE_UPGRADE_FILES
