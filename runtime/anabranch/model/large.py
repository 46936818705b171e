from anabranch.model.values.large import *  # noqa
