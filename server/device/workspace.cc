#include "server/device/workspace.h"
