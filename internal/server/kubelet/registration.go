// Package kubelet registers the driver with the kubelet of its node.
//
// The kubelet calls every socket that appears in its plugins_registry directory, and those that it finds
// there when it starts. Keeping a socket in that directory thus covers a restart of either side.
package kubelet

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/hashicorp/go-hclog"
	"google.golang.org/grpc"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

const checkInterval = time.Second

// Config says what to register, and where.
type Config struct {
	Dir        string // the kubelet's root directory
	DriverName string
	Socket     string // the CSI socket, at the absolute path by which the kubelet reaches it
	Log        hclog.Logger
	// Report is told the outcome of each registration: a problem, or nil once it has succeeded.
	Report func(*volume.Problem)
}

// Register keeps the driver registered until ctx ends, and then withdraws it.
// The CSI socket must be listening already: the kubelet calls it at once.
func Register(ctx context.Context, config Config) error {
	server := grpc.NewServer()
	registration.RegisterRegistrationServer(server, &registrar{config: config})
	defer server.Stop()

	path := filepath.Join(config.Dir, "plugins_registry", config.DriverName+"-reg.sock")
	for {
		listener, err := listen(path)
		if err != nil {
			return fmt.Errorf("register with the kubelet: %w: check that --kubelet-dir is the kubelet's root directory", err)
		}
		// Serve ends when the listener is closed.
		go func() { _ = server.Serve(listener) }()
		awaitRemoval(ctx, path)
		if ctx.Err() != nil {
			// Closing removes the socket, which tells the kubelet that the driver has gone.
			_ = listener.Close()
			return nil
		}
		config.Log.Warn("the registration socket was removed, so registering again", "socket", path)
		listener.SetUnlinkOnClose(false)
		_ = listener.Close()
	}
}

// listen replaces any socket that a killed driver left, since the kubelet only notices a new file.
func listen(path string) (*net.UnixListener, error) {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: path})
	if err != nil {
		return nil, err
	}
	if err := os.Chmod(path, 0o600); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// awaitRemoval returns when the file is gone or ctx has ended.
func awaitRemoval(ctx context.Context, path string) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(checkInterval):
			if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
				return
			}
		}
	}
}

type registrar struct {
	registration.UnimplementedRegistrationServer
	config Config
}

func (r *registrar) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{
		Type:              registration.CSIPlugin,
		Name:              r.config.DriverName,
		Endpoint:          r.config.Socket,
		SupportedVersions: []string{"1.0.0"},
	}, nil
}

func (r *registrar) NotifyRegistrationStatus(_ context.Context, status *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	var problem *volume.Problem
	if status.GetPluginRegistered() {
		r.config.Log.Info("registered with the kubelet")
	} else {
		r.config.Log.Error("the kubelet could not register the driver, and will try again",
			"error", status.GetError(), "socket", r.config.Socket)
		problem = volume.NewProblem(volume.NotRegistered,
			"the kubelet has refused to register the driver (%s), so no pod on this node can mount its volumes: remove the cause, and the kubelet tries again", status.GetError())
	}
	r.config.Report(problem)
	return &registration.RegistrationStatusResponse{}, nil
}
