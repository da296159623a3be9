package s3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"sync/atomic"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials/ec2rolecreds"

	"github.com/tierstore/tierstore/internal/origin"
)

// credentials tells a failure to find credentials from a failure of S3.
type credentials struct {
	chain  aws.CredentialsProvider
	worked atomic.Bool
}

type credentialsError struct{ error }

// Retrieve drops the chain's own error, which can quote a credential process's output.
func (c *credentials) Retrieve(ctx context.Context) (aws.Credentials, error) {
	found, err := c.chain.Retrieve(ctx)
	if err == nil {
		c.worked.Store(true)
		return found, nil
	}
	_, isNetwork := errors.AsType[*url.Error](err)
	// The instance's role is what the chain falls back on when nothing is set.
	unset := aws.IsCredentialsProvider(c.chain, (*ec2rolecreds.Provider)(nil))
	switch {
	case c.worked.Load(), isNetwork && !unset:
		err = origin.Transient{Err: fmt.Errorf("the source of AWS credentials failed (%s); check that it can be reached, or sign in again", cmp.Or(errorCode(err), "no answer"))}
	case unset:
		err = fmt.Errorf("%w: no AWS credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or for a public bucket %s=true", origin.ErrDenied, anonymousSetting)
	default:
		err = fmt.Errorf("%w: the profile or role gave no AWS credentials (%s); `aws sts get-caller-identity` shows why", origin.ErrDenied, cmp.Or(errorCode(err), "no error code"))
	}
	return aws.Credentials{}, credentialsError{err}
}
