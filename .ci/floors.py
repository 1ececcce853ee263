"""Prints setup.cfg's requirements for the tests, with each floor `>=X` as the pin `==X.*`."""

import re
from configparser import ConfigParser

setup = ConfigParser()
setup.read("setup.cfg")
extras = setup["options.extras_require"]
for line in (setup["options"]["install_requires"] + extras["all"] + extras["dev"]).splitlines():
    # The lint tools have no floor, and are not needed.
    if re.search("[<>=]", line):
        print(re.sub(r"^([\w-]+)>=([\d.]+)", r"\1==\2.*", line))
