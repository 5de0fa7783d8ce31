// Package forward passes a gRPC call on to another node, and that node's answer back. It finds a call's messages by
// the name of its method, so it serves every service, and a new call needs no code here.
package forward

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/hostpath-csi/hostpath-csi/internal/api/rpcerror"
	"github.com/hostpath-csi/hostpath-csi/internal/volume"
)

// Call passes a unary call on over conn, or has local answer it if conn is nil. The method is in gRPC's form,
// /SERVICE/METHOD.
func Call[Req, Reply any](ctx context.Context, conn grpc.ClientConnInterface, method string, req Req, local func(context.Context, Req) (Reply, error)) (none Reply, _ error) {
	if conn == nil {
		return local(ctx, req)
	}
	found, err := lookUp(method)
	if err != nil {
		return none, err
	}
	reply := found.reply.New().Interface()
	if err := conn.Invoke(ctx, method, req, reply); err != nil {
		return none, err
	}
	return reply.(Reply), nil
}

// MethodOf returns the method that takes a request. It is for services in which each method has its own request
// message, declared in the same file, as in CSI.
func MethodOf(req proto.Message) string {
	message := req.ProtoReflect().Descriptor()
	services := message.ParentFile().Services()
	for i := range services.Len() {
		methods := services.Get(i).Methods()
		for j := range methods.Len() {
			if method := methods.Get(j); method.Input() == message {
				return fmt.Sprintf("/%s/%s", method.Parent().FullName(), method.Name())
			}
		}
	}
	return ""
}

// Route leads to the node that a request is for. Conn is nil if this node is to answer.
type Route struct {
	Node string
	Conn grpc.ClientConnInterface
}

// Target finds the route of a request. Of a stream, it is given the first request.
type Target func(ctx context.Context, req proto.Message) (Route, error)

// follow runs a call along its route. A volume can move after its route was found. Its old node then answers
// NOT_FOUND, which a caller takes as final, so that answer stands only if the route is still the same.
func (target Target) follow(ctx context.Context, req proto.Message, call func(grpc.ClientConnInterface) error) error {
	route, err := target(ctx, req)
	if err != nil {
		return err
	}
	if err = call(route.Conn); rpcerror.Cause(err) != codes.NotFound {
		return err
	}
	now, unrouted := target(ctx, req)
	switch {
	case rpcerror.Cause(unrouted) == codes.Unavailable:
		return unrouted
	case unrouted == nil && now.Node != route.Node:
		return rpcerror.Status(req, volume.ErrUnavailable.Errorf("the volume has just left node %q: try again", route.Node))
	}
	return err
}

// Service returns the options with which a server passes each call of one of its services on to that call's target.
func Service(name string, target Target) []grpc.ServerOption {
	prefix := "/" + name + "/"
	unary := func(ctx context.Context, req any, info *grpc.UnaryServerInfo, local grpc.UnaryHandler) (reply any, err error) {
		if !strings.HasPrefix(info.FullMethod, prefix) {
			return local(ctx, req)
		}
		err = target.follow(ctx, req.(proto.Message), func(conn grpc.ClientConnInterface) (err error) {
			reply, err = Call(ctx, conn, info.FullMethod, req, local)
			return err
		})
		return reply, err
	}
	stream := func(server any, caller grpc.ServerStream, info *grpc.StreamServerInfo, local grpc.StreamHandler) error {
		found, err := lookUp(info.FullMethod)
		if err != nil || !strings.HasPrefix(info.FullMethod, prefix) {
			return local(server, caller)
		}
		first := found.request.New().Interface()
		if err := caller.RecvMsg(first); err != nil {
			return err
		}
		return target.follow(caller.Context(), first, func(conn grpc.ClientConnInterface) error {
			if conn == nil {
				return local(server, &rewoundStream{caller, first})
			}
			return found.relay(conn, caller, first)
		})
	}
	return []grpc.ServerOption{grpc.ChainUnaryInterceptor(unary), grpc.ChainStreamInterceptor(stream)}
}

// rewoundStream gives a handler the first request of its stream, which has been read already.
type rewoundStream struct {
	grpc.ServerStream
	first proto.Message
}

func (s *rewoundStream) RecvMsg(into any) error {
	if s.first == nil {
		return s.ServerStream.RecvMsg(into)
	}
	proto.Merge(into.(proto.Message), s.first)
	s.first = nil
	return nil
}

// rpc is what the generated code has registered of a method.
type rpc struct {
	method         string
	streams        grpc.StreamDesc
	request, reply protoreflect.MessageType
}

func lookUp(method string) (rpc, error) {
	name := strings.ReplaceAll(strings.TrimPrefix(method, "/"), "/", ".")
	descriptor, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(name)) // It is nil if unknown.
	m, isMethod := descriptor.(protoreflect.MethodDescriptor)
	if !isMethod {
		return rpc{}, fmt.Errorf("cannot forward the unknown call %q", method)
	}
	request, requestErr := protoregistry.GlobalTypes.FindMessageByName(m.Input().FullName())
	reply, replyErr := protoregistry.GlobalTypes.FindMessageByName(m.Output().FullName())
	streams := grpc.StreamDesc{ClientStreams: m.IsStreamingClient(), ServerStreams: m.IsStreamingServer()}
	return rpc{method, streams, request, reply}, errors.Join(requestErr, replyErr)
}

// relay passes on all of a stream's requests, and then passes back all of its replies. So it cannot carry a call in
// which the two take turns.
func (r rpc) relay(conn grpc.ClientConnInterface, caller grpc.ServerStream, request proto.Message) error {
	onward, err := conn.NewStream(caller.Context(), &r.streams, r.method)
	if err != nil {
		return err
	}
	// When a send fails, the other node's answer has the cause.
	for onward.SendMsg(request) == nil && r.streams.ClientStreams {
		request = r.request.New().Interface()
		if err := caller.RecvMsg(request); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return err
		}
	}
	if err := onward.CloseSend(); err != nil {
		return err
	}
	for {
		reply := r.reply.New().Interface()
		if err := onward.RecvMsg(reply); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := caller.SendMsg(reply); err != nil || !r.streams.ServerStreams {
			return err
		}
	}
}
