package cluster

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/hostpath-csi/hostpath-csi/internal/cluster/routing"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Any other kind of error would count as the node's refusal, and callers would not try again.
func TestAMessageThatIsGivenUpOnIsUnanswered(t *testing.T) {
	for name, limit := range map[string]time.Duration{"its time is up": 500 * time.Millisecond, "its caller has left": time.Hour} {
		t.Run(name, func(t *testing.T) {
			ctx, leave := context.WithTimeout(t.Context(), limit)
			defer leave()
			instances := startInstances(t, func(string) routing.Local {
				return routing.Local{Volumes: &fakeNode{}, Controller: &fakeNode{}, Confer: func(context.Context, []byte, io.Reader) ([]byte, error) {
					if limit == time.Hour {
						leave()
					}
					<-t.Context().Done()
					return nil, nil
				}}
			}, "a", "b")

			_, err := instances[0].Confer(ctx, "b", []byte("{}"), nil)
			if !errors.Is(err, volume.ErrUnavailable) || !strings.Contains(err.Error(), `node "b"`) {
				t.Fatalf("got %v", err)
			}
		})
	}
}
