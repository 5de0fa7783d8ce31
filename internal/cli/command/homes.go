package command

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
)

// RecordHelp ends the help of each command that changes a volume's homes.
const RecordHelp = `Nomad and Kubernetes keep their own record of where a volume can be used, and the operator makes it follow.
Without the operator, run this command through kubectl-hostpath or nomad-hostpath, which then change that record too.`

// RemarkOnRecord reminds the user that the orchestrator's record must follow a change of homes.
func RemarkOnRecord(cmd *cobra.Command) {
	if !IsRemote(cmd.Context()) {
		Remark(cmd, "The record that Nomad or Kubernetes has of a volume must follow its homes, which the operator sees to. "+
			"Without it, kubectl-hostpath and nomad-hostpath change both: run this command through them if a volume is theirs.")
	}
}

// Forever makes ChangeHomes wait without a limit.
const Forever time.Duration = -1

const howToGoOn = "The rest needs the volume unused, and %s. Stop its workload, as with \"nomad job stop\" or \"kubectl scale --replicas 0\", and start it again when this command has ended."

var errInUse = exit.Errorf(exit.Conflict, "it is in use: stop its workload, and run this again")

// ChangeHomes shows the progress of a change, and returns its last message. It gives up with errInUse once it has
// waited for the volume to be idle for the given time.
func ChangeHomes(cmd *cobra.Command, c *client.Client, req *adminpb.ChangeHomesRequest, wait time.Duration) (*adminpb.HomesProgress, error) {
	return Follow(cmd, c.Admin.ChangeHomes, req, wait)
}

// Follow is ChangeHomes for any call that reports its progress in that way.
func Follow[Request any](cmd *cobra.Command,
	call func(context.Context, Request, ...grpc.CallOption) (grpc.ServerStreamingClient[adminpb.HomesProgress], error), req Request, wait time.Duration,
) (*adminpb.HomesProgress, error) {
	progress := display.StartProgress(cmd.ErrOrStderr(), "Asking the driver", 0)
	defer progress.Stop()
	var waitingSince time.Time
	return retryWhileBusy(cmd.Context(), func(ctx context.Context) (*adminpb.HomesProgress, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		stream, err := call(ctx, req)
		if err != nil {
			return nil, err
		}
		for {
			next, err := stream.Recv()
			switch {
			case errors.Is(err, io.EOF):
				return nil, exit.Errorf(exit.Failed, "the driver has not said how the change ended: run this again")
			case err != nil:
				return nil, err
			case next.GetStep() == adminpb.HomesProgress_DONE:
				return next, nil
			case next.GetStep() == adminpb.HomesProgress_COPYING:
				progress.Set("Copying to "+next.GetNode(), next.GetBytes(), next.GetTotalBytes())
			case next.GetStep() == adminpb.HomesProgress_WAITING:
				progress.Set("Waiting for the volume to be unused", 0, 0)
				if waitingSince.IsZero() {
					if waitingSince = time.Now(); wait != 0 {
						progress.Remark(fmt.Sprintf(howToGoOn, cmp.Or(next.GetFinding().GetWhat(), "it is in use")))
					}
				}
				if wait != Forever && time.Since(waitingSince) >= wait {
					return nil, errInUse
				}
			}
		}
	})
}
