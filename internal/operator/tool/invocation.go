package tool

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/api/remotepb"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/exit"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/page/loopback"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/savefile"
	"github.com/hostpath-csi/hostpath-csi/internal/volume/ident"
)

// headStart is how long one driver is waited for before the next is asked too. A dead node's driver counts as running
// for up to a minute.
const headStart = 2 * time.Second

// invocation is a user's command, and the drivers in which it could run.
type invocation struct {
	orchestrator orchestrator
	drivers      []driver
	tool         string // what the user has typed before args
	args         []string
}

func (in invocation) run(ctx context.Context) error {
	if in.args[0] == loopback.CommandName {
		return in.showPage(ctx)
	}
	s, err := in.reach(ctx, "")
	if err != nil {
		return err
	}
	defer s.close()
	switch plan := s.plan; {
	case plan.GetChange() != nil:
		return in.changeHomes(ctx, s)
	case plan.GetPlace() == remotepb.Plan_EACH_NODE:
		return in.runOnEach(ctx)
	case plan.GetPlace() == remotepb.Plan_ONLY_NODE && len(in.drivers) > 1:
		return exit.Errorf(exit.Invalid, "this command is about one node: name it with --node")
	case plan.GetPlace() == remotepb.Plan_NAMED_NODE && plan.GetNode() != plan.GetSelf():
		if s, err = in.reach(ctx, plan.GetNode()); err != nil {
			return err
		}
		defer s.close()
	}
	return in.runWithFile(ctx, s)
}

// reach connects to the driver of the node with this key, or for no key to the first that answers.
func (in invocation) reach(ctx context.Context, key string) (*session, error) {
	racing, cancel := context.WithCancel(ctx)
	defer cancel()
	sessions, failures := make(chan *session), make(chan error, len(in.drivers))
	try := func(d driver) {
		s, err := in.connect(racing, d)
		if err != nil || key != "" && s.plan.GetSelf() != key {
			failures <- err
		} else {
			select {
			case sessions <- s:
				return
			case <-racing.Done():
			}
		}
		if s != nil {
			s.close()
		}
	}
	var refusal error
	for waiting, pending := in.inOrder(key), 0; len(waiting)+pending > 0; {
		if len(waiting) > 0 {
			go try(waiting[0])
			waiting, pending = waiting[1:], pending+1
		}
		select {
		case s := <-sessions:
			return s, nil
		case err := <-failures:
			pending, refusal = pending-1, errors.Join(refusal, err)
		case <-time.After(headStart):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	advice := "no driver of this release answers: check that you may run commands in it, and upgrade it if it is older"
	if key != "" {
		advice = fmt.Sprintf("no driver of this release answers as node %s: see the command \"node list\"", key)
	}
	return nil, errors.Join(exit.Errorf(exit.Unavailable, "%s", advice), refusal)
}

// inOrder puts the driver that is most likely to do first. A node's key is normally its name. A node that a command
// names is normally alive, unless the command takes volumes off it.
func (in invocation) inOrder(key string) []driver {
	rank := func(d driver) int {
		switch {
		case ident.NodeKey(d.nodeName) == key:
			return 0
		case !slices.Contains(in.args, d.nodeName):
			return 2
		case slices.Contains(in.args, "evacuate") || slices.Contains(in.args, "remove"):
			return 3
		}
		return 1
	}
	return slices.SortedStableFunc(slices.Values(in.drivers), func(a, b driver) int { return rank(a) - rank(b) })
}

func (in invocation) runOnEach(ctx context.Context) (failure error) {
	for _, d := range in.drivers {
		remark("== %s", d.nodeName)
		s, err := in.connect(ctx, d)
		if err == nil {
			err = s.run(ctx, in.args, nil, os.Stdout, os.Stderr)
			s.close()
		} else {
			err = exit.Errorf(exit.Unavailable, "%v", err)
		}
		if ctx.Err() != nil {
			return ctx.Err()
		}
		if err != nil {
			failure = exited(report(err))
		}
	}
	return failure
}

// runWithFile connects the command's stream, if it has one, to a file on this machine.
func (in invocation) runWithFile(ctx context.Context, s *session) error {
	var path string
	if position := int(s.plan.GetFile()); position > 0 && position <= len(in.args) {
		path = in.args[position-1]
	}
	switch stream := s.plan.GetStream(); {
	case stream == remotepb.Plan_INPUT && path != "":
		file, err := os.Open(path)
		if err != nil {
			return err
		}
		defer func() { _ = file.Close() }()
		return s.run(ctx, in.args, file, os.Stdout, os.Stderr)
	case stream == remotepb.Plan_INPUT && display.IsTerminal(os.Stdin):
		return exit.Errorf(exit.Invalid, "there is no archive to read: give a FILE, or pipe one in")
	case stream == remotepb.Plan_INPUT:
		return s.run(ctx, in.args, os.Stdin, os.Stdout, os.Stderr)
	case stream == remotepb.Plan_OUTPUT && path != "":
		err := savefile.Save(path, s.plan.GetForce(), func(file io.Writer) error { return s.run(ctx, in.args, nil, file, os.Stderr) })
		if info, statErr := os.Stat(path); err == nil && statErr == nil {
			fmt.Printf("Saved %s (%d bytes).\n", path, info.Size())
		}
		return err
	case stream == remotepb.Plan_OUTPUT && display.IsTerminal(os.Stdout):
		return exit.Errorf(exit.Invalid, "this would put binary data on the terminal: give a FILE, or redirect the output")
	}
	return s.run(ctx, in.args, nil, os.Stdout, os.Stderr)
}
