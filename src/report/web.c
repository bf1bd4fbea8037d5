/* The files of web/, as strings. */
#include "report/export.h"

const char flame_script[] = {
#embed "web/flame.js" suffix(, 0)
};

const char page_script[] = {
#embed "web/page.js" suffix(, 0)
};

const char page_style[] = {
#embed "web/page.css" suffix(, 0)
};
