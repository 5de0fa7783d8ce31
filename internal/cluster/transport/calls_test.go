package transport

import (
	"fmt"
	"strings"
	"testing"
)

func TestAPanicWhileAskingNodesReachesTheCallersGoroutine(t *testing.T) {
	defer func() {
		if cause := fmt.Sprint(recover()); !strings.Contains(cause, "bug on b") {
			t.Fatal(cause)
		}
	}()
	Each([]string{"b"}, func(key string) (int, error) { panic("bug on " + key) })
}
