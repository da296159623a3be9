// Package s3 lets [github.com/tierstore/tierstore/tiered] load s3://bucket/prefix
// paths. Import it for that effect:
//
//	import _ "github.com/tierstore/tierstore/s3"
//
// It stands apart so that other programs need not link the AWS SDK.
//
// Credentials, the region and the endpoint come from the SDK's usual variables
// and files. Two settings that the SDK lacks take true or false:
//
//	TIERSTORE_S3_PATH_STYLE  put the bucket in the path, not the host name
//	TIERSTORE_S3_ANONYMOUS   sign nothing, for a public bucket
package s3
