package command

import (
	"context"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
)

const retryPause = 500 * time.Millisecond

// Call shows progress during a call, and repeats the call for as long as the driver says that it is busy.
func Call[Request, Response any](cmd *cobra.Command, doing string,
	call func(context.Context, Request, ...grpc.CallOption) (Response, error), req Request,
) (Response, error) {
	defer display.StartProgress(cmd.ErrOrStderr(), doing, 0).Stop()
	return retryWhileBusy(cmd.Context(), func(ctx context.Context) (Response, error) { return call(ctx, req) })
}

// retryWhileBusy repeats a call for as long as the driver answers that an operation is still in progress.
func retryWhileBusy[T any](ctx context.Context, call func(context.Context) (T, error)) (T, error) {
	for {
		answer, err := call(ctx)
		if status.Code(err) != codes.Aborted {
			return answer, err
		}
		select {
		case <-ctx.Done():
			return answer, ctx.Err()
		case <-time.After(retryPause):
		}
	}
}
