package hostvol_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/hostpath-csi/hostpath-csi/internal/engine"
	"github.com/hostpath-csi/hostpath-csi/internal/records/recovery"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
	"github.com/hostpath-csi/hostpath-csi/pkg/controller"
	"github.com/hostpath-csi/hostpath-csi/pkg/hostvol"
	"github.com/hostpath-csi/hostpath-csi/pkg/node"
)

// sized is a plugin whose volumes have their room reserved.
type sized struct{ scratch }

func (sized) Plan(req hostvol.Request) (hostvol.Plan, error) {
	return hostvol.Plan{Bytes: req.MinBytes, Managed: true, Enforced: true}, nil
}

func TestALayoutIsAllThatOpenNeeds(t *testing.T) {
	layout := hostvol.Layout{NodeID: "n1", DataDir: t.TempDir()}
	m := must(hostvol.Open(hostvol.Config{Layout: layout, Builtins: map[string]hostvol.Plugin{"sized": sized{}}}))
	m.Start()
	for name, c := range map[string]struct {
		parameters map[string]string
		want       error
	}{
		"the default plugin":  {nil, nil},
		"a size that is held": {map[string]string{"plugin": "sized"}, nil},
		"an unknown plugin":   {map[string]string{"plugin": "other"}, hostvol.ErrInvalid},
		"a path":              {map[string]string{"path": t.TempDir()}, hostvol.ErrInvalid},
	} {
		if _, err := (*engine.Engine)(m).Volumes().Create(t.Context(), volume.Spec{Name: name, Size: volume.Range{Min: 1 << 20}, Parameters: c.parameters}); !errors.Is(err, c.want) {
			t.Errorf("%s: got %v, want %v", name, err, c.want)
		}
	}
	if err := errors.Join(m.Close(t.Context()), m.Close(t.Context())); err != nil {
		t.Fatal(err)
	}
	if _, err := (*engine.Engine)(m).Volumes().Create(t.Context(), volume.Spec{Name: "late"}); !errors.Is(err, volume.ErrUnavailable) {
		t.Errorf("after Close: got %v", err)
	}
	if found := must(recovery.Check(recovery.RecoveryConfig{Layout: layout})); len(found.Volumes) != 2 {
		t.Errorf("the state holds %+v", found)
	}
}

func TestOpenNamesWhatItLacks(t *testing.T) {
	if _, err := hostvol.Open(hostvol.Config{}); err == nil || !strings.Contains(err.Error(), "DataDir") {
		t.Errorf("got %v", err)
	}
}

// A program that embeds the handlers has no interceptor of ours to give errors their codes.
func TestAHandlersErrorHasItsCode(t *testing.T) {
	m := must(hostvol.Open(hostvol.Config{Layout: hostvol.Layout{NodeID: "n1", DataDir: t.TempDir()}}))
	defer func() { _ = m.Close(t.Context()) }()
	_, missing := controller.New(m).DeleteVolume(t.Context(), &csi.DeleteVolumeRequest{})
	_, unknown := node.New("n1", m).NodeGetVolumeHealth(t.Context(), &csi.NodeGetVolumeHealthRequest{VolumeId: "none@n1"})
	if status.Code(missing) != codes.InvalidArgument || status.Code(unknown) != codes.NotFound {
		t.Errorf("got %v and %v", missing, unknown)
	}
}
