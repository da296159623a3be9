package main

import _ "github.com/tierstore/tierstore/s3" // for s3:// paths
