package page

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"

	"github.com/hostpath-csi/hostpath-csi/internal/api/admin/adminpb"
	"github.com/hostpath-csi/hostpath-csi/internal/api/wire"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/client"
	"github.com/hostpath-csi/hostpath-csi/internal/cli/display"
)

const (
	hostile    = "\"'><img src=x>\u202e"
	snapshotID = "99999999-0000-4000-8000-000000000000@a"
)

func volumeID(i int) string { return fmt.Sprintf("%08d-0000-4000-8000-000000000000@a", i) }

// fakeAdmin is one node, on which every text that a workload or a tenant chooses is hostile.
type fakeAdmin struct {
	adminpb.UnimplementedAdminServer
	volumes []*adminpb.Volume
}

func (fakeAdmin) ListNodes(context.Context, *adminpb.ListNodesRequest) (*adminpb.ListNodesResponse, error) {
	return &adminpb.ListNodesResponse{Nodes: []*adminpb.Node{{Key: "a", Disks: []*wire.Disk{{Name: hostile}}}}}, nil
}

func (fakeAdmin) GetInventory(context.Context, *adminpb.GetInventoryRequest) (*adminpb.Inventory, error) {
	return new(adminpb.Inventory), nil
}

func (f fakeAdmin) ListVolumes(context.Context, *adminpb.ListRequest) (*adminpb.ListVolumesResponse, error) {
	return &adminpb.ListVolumesResponse{Volumes: f.volumes}, nil
}

func (fakeAdmin) ListSnapshots(context.Context, *adminpb.ListRequest) (*adminpb.ListSnapshotsResponse, error) {
	return &adminpb.ListSnapshotsResponse{Snapshots: []*adminpb.Snapshot{{Id: snapshotID, Name: hostile, VolumeId: volumeID(0), Created: 1}}}, nil
}

func (fakeAdmin) ListFiles(_ *adminpb.FilesRequest, stream grpc.ServerStreamingServer[adminpb.FileList]) error {
	return stream.Send(&adminpb.FileList{Directory: true, Files: []*adminpb.File{
		{Name: []byte(hostile + "\xff"), Type: adminpb.File_REGULAR}, {Name: []byte(hostile), Type: adminpb.File_DIRECTORY},
		{Name: []byte(hostile), Type: adminpb.File_SYMLINK, LinkTarget: []byte(hostile)},
	}})
}

// GetFile sends the path as the content. The file /torn fails after its first megabytes.
func (fakeAdmin) GetFile(req *adminpb.GetFileRequest, stream grpc.ServerStreamingServer[wire.Frame]) error {
	return wire.WriteFrames(stream.Send, func(w io.Writer) error {
		if string(req.GetFile().GetPath()) == "/torn" {
			_, _ = w.Write(make([]byte, 4<<20))
			return errors.New("the disk has failed")
		}
		_, err := w.Write(req.GetFile().GetPath())
		return err
	})
}

// newPage returns a page on a fake driver. A GET that runs a command would panic, since there is no Runner.
func newPage(t testing.TB, volumes int) http.Handler {
	var admin fakeAdmin
	for i := range volumes {
		admin.volumes = append(admin.volumes, &adminpb.Volume{
			Id: volumeID(i), Name: hostile, Claim: fmt.Sprint(hostile, "/Claim-", i), Bytes: 100, Usage: &adminpb.Usage{UsedBytes: 1},
			Node: "a", Role: "primary", Homes: []*adminpb.Home{{Node: "a", Role: "primary"}, {Node: "b", Role: "standby", AsOf: time.Now().UnixMilli(), Error: hostile}},
			Parameters: map[string]string{hostile: hostile}, Problems: []*wire.Problem{{Reason: "DiskFull", Message: hostile}},
		})
	}
	socket := t.TempDir() + "/s"
	listener, err := net.Listen("unix", socket)
	if err != nil {
		t.Fatal(err)
	}
	server := grpc.NewServer()
	adminpb.RegisterAdminServer(server, admin)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	cmd := new(cobra.Command)
	cmd.SetContext(t.Context())
	c, err := client.Connect(cmd, client.Target{Endpoint: socket, Named: true})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(c.Close)
	return New(c, strings.Clone, nil)
}

func send(page http.Handler, method, target, form string) *httptest.ResponseRecorder {
	r, w := httptest.NewRequest(method, target, strings.NewReader(form)), httptest.NewRecorder()
	r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	page.ServeHTTP(w, r)
	return w
}

func TestHostileNamesStayText(t *testing.T) {
	page, volume, escaped := newPage(t, 1), "?volume="+volumeID(0), url.QueryEscape(hostile)
	for target, code := range map[string]int{
		"/": 200, "/volumes?search=%22%3E%3Cimg": 200, "/volumes": 200, "/deleted": 200, "/volume" + volume: 200, "/volume?volume=" + escaped: 404,
		"/revert" + volume + "&snapshot=" + snapshotID: 200, "/promote" + volume + "&node=b": 200, "/promote" + volume + "&node=a": 409,
		"/files" + volume + "&source=" + snapshotID + "&path=" + escaped: 200,
	} {
		got := send(page, "GET", target, "")
		if body := got.Body.String(); got.Code != code || !strings.Contains(body, "&gt;&lt;img") || strings.Contains(body, "<img") || strings.Contains(body, "\u202e") {
			t.Errorf("%s gives %d:\n%s", target, got.Code, body)
		}
	}
}

func TestADownloadIsNoPageAndFailsUnlessItIsWhole(t *testing.T) {
	page := newPage(t, 1)
	got := send(page, "GET", "/download?source="+snapshotID+"&path=a%0D%0A%FF.html", "")
	if h := got.Header(); got.Body.String() != "/a\r\n\xff.html" || h.Get("Content-Type") != "application/octet-stream" || !strings.HasPrefix(h.Get("Content-Disposition"), "attachment; ") {
		t.Errorf("got %q with %v", got.Body, h)
	}
	server := httptest.NewServer(page)
	defer server.Close()
	torn, err := http.Get(server.URL + "/download?path=torn&source=" + snapshotID)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = torn.Body.Close() }()
	if _, err := io.Copy(io.Discard, torn.Body); err == nil {
		t.Error("a part of a file passes for the whole")
	}
}

func TestAButtonRunsItsCommandOnceAndShowsItsProgress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var ran [][]string
		finish := make(chan bool)
		page := New(nil, strings.Clone, func(args []string, output io.Writer) bool {
			ran = append(ran, args)
			_, _ = io.WriteString(output, display.EraseLine+"Reverting: 3s")
			<-finish
			_, _ = io.WriteString(output, "Error: <img>")
			return false
		})
		form := "id=1&action=revert&snapshot=--discard-current&volume=" + volumeID(0)
		send(page, "POST", "/job", form)
		send(page, "GET", "/job?confirmed&"+form, "")
		send(page, "POST", "/job", "id=2&action=promote&node=b&volume="+volumeID(0))
		if synctest.Wait(); ran != nil {
			t.Fatalf("without a confirmation, it has run %q", ran)
		}
		send(page, "POST", "/job", form+"&confirmed")
		send(page, "POST", "/job", form+"&confirmed")
		if synctest.Wait(); len(ran) != 1 || !slices.Equal(ran[0], []string{"volume", "revert", "--", volumeID(0), "--discard-current"}) {
			t.Errorf("it has run %q", ran)
		}
		if got := send(page, "GET", "/job?id=1", ""); got.Header().Get("Refresh") == "" || !strings.Contains(got.Body.String(), "Reverting: 3s") {
			t.Errorf("while it runs:\n%s", got.Body)
		}
		close(finish)
		synctest.Wait()
		if got := send(page, "GET", "/job?id=1", ""); got.Header().Get("Refresh") != "" || !strings.Contains(got.Body.String(), "Revert failed") || strings.Contains(got.Body.String(), "<img") {
			t.Errorf("after its end:\n%s", got.Body)
		}
	})
}

func TestManyVolumesAreShownInPartsAndCanBeSearched(t *testing.T) {
	page := newPage(t, 5000)
	for target, want := range map[string]int{"/": shownInOverview, "/volumes": shownRows, "/volumes?from=4990": 10, "/volumes?from=-1": shownRows, "/volumes?search=CLAIM-4321": 1} {
		if got := strings.Count(send(page, "GET", target, "").Body.String(), `href="volume?`); got != want {
			t.Errorf("%s shows %d volumes, want %d", target, got, want)
		}
	}
}

func BenchmarkAPageOf5000Volumes(b *testing.B) {
	page := newPage(b, 5000)
	for b.Loop() {
		send(page, "GET", "/volumes", "")
	}
}
